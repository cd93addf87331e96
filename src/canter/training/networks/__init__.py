"""The networks that act and judge, built to fit an env's spaces."""
