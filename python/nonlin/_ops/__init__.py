"""The functions, each described once as an Op, and the dispatch of a call to an adapter."""
