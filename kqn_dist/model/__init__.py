"""The KQN, ragged batches, the recurrence with its back ends, and the saved-model format."""
