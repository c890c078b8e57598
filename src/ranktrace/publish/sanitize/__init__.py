"""Taking what identifies a cluster or a person out of tables, findings and the config."""
