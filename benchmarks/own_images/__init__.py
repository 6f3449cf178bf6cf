"""What a person gets from their own examples: each method, at each number of examples, and how long it takes."""
