"""What is learnt of one part, and how."""
