"""SGLang imports each module of this package, and serves the classes in its `EntryClass`."""
