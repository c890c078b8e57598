"""What the readers of Nsight Systems' formats are made of."""
