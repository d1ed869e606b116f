"""Times operators against their peers, and checks that the results agree."""
