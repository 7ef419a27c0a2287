# Multi-label classification: any number of labels for each text or text pair.
name: multilabel
