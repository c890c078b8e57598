"""The fault lab: real faults in real workers, diagnosed blind and scored. See docs/lab.md."""
