"""The verbs that stand on run folders. A run itself uses none of them."""
