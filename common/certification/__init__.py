"""Certificates: the score that ranks a head's rows, and the threshold that bounds its risk."""
