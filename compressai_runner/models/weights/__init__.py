"""A model's weights and coding tables: finding, loading, transferring and updating them."""
