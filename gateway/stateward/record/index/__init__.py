"""A rebuildable SQL index of the chain. It only selects journals; audit answers come from them.

index       the queries; start here
indexer     brings the index up to date
database    the tables and the connection
summaries   the rows of listings; no SQLAlchemy is imported
audit       an audit's query and its answer, likewise
events      one journal's changes and calls
terms       what an event is found by; a new filter goes here
candidates  selects the trials that may match a query
search      collects a query's matches
bundles     answers an audit from a bundle, with no index
copies      merges the copies that several journals hold of one change
"""
