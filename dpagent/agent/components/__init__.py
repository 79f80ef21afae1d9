"""The parts that the loop drives. `Agent` lists them in order."""
