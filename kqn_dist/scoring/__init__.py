"""From a model and a shard of students to result tables."""
