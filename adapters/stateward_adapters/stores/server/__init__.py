"""What the PostgreSQL and MySQL stores share. A store for another SQL server subclasses these bases.

store       `ServerStore` picks copy or source, `OwnDatabases` tracks copies, `ServerSession` validates setup
role_notes  what the roles were as a trial began, for after a crash
url         parses and rewrites URLs, and masks passwords
"""
