"""Everything that talks to Open vSwitch, and the flows that we give it."""
