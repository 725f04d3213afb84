temperature: null  # 1 by default; 0 always takes the likeliest word
entropy_bits: null  # in place of a temperature: find, at each step, the one that gives this entropy
min_probability: null  # in place of a temperature: find the one that gives the least likely word this chance
top_k: null  # keep the k likeliest words
top_p: null  # keep the fewest words that hold this share of the probability
min_p: null  # keep the words that are at least this times as likely as the likeliest
seed: 0
draws: 10000  # in the six-word example, which is shown when there is no model
model: null  # from `manyheads train data=tokens`
prompt: null
length: 30  # words to generate
device: auto  # or cpu, or cuda
