kind: wordpiece
