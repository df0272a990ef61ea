"""Ray: thin adapters over functions that also run without it. Nothing else imports Ray.

Import the other modules only inside `session.connect`, which sets what Ray reads on import.
"""
