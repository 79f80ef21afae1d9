"""`dpagent monitor`, on the agent's side. It is imported when somebody first watches."""
