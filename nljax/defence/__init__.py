"""The optimal coverage against a learned attacker, its certificate, and patrol schedules."""
