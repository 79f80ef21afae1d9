"""Extensions. This version loads none, and refuses a configuration that switches one on."""
