"""The long jobs: extracting features, and building a bank. A `Runtime` says where their batches run."""
