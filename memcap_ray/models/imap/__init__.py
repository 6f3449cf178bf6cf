"""IMAP, the paragraph captioner of Xu et al. 2020. Equation numbers are that paper's."""
