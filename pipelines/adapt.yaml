# Domain adaptation: continued pretraining, and a table of the loss and the task scores before and after it.
#   bertmill run pipeline=adapt model.pretrained=FacebookAI/roberta-base corpus.path=~/notes task.train=reviews.csv
# Unless you set a budget, it takes 10,000 steps or 40 epochs, whichever is less. docs/adapting.md has the details.
defaults:
  - override /objective: mlm
  - _self_

compare_pretrained: true
task:
  seeds: 3
