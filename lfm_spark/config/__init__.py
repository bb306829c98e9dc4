"""The settings schema, its loading from files and keywords, and the scope of each setting."""
