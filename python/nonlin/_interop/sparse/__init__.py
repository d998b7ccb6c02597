"""SelectedRows and scipy.sparse."""
