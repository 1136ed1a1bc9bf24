"""The Ray session and the actor pools. The only package that imports Ray."""
