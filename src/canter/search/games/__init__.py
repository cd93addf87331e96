"""The games that come with canter, and the ways to bring others."""
