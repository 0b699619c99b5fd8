"""What a verdict may claim."""

# A shorter proof can fall between two of a server's pauses, such as its garbage collections.
PROOF_S = 60
