"""C²Aug: cross-bag augmentation and contrastive losses."""
