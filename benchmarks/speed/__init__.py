"""Every speed ratio, with both sides measured in the same run."""
