"""The stored formats: coded images, coded clips and bundles."""
