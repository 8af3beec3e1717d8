The parrot lives above the stable, where the rafters are warm and the gossip is free.
Every morning she counts the horses, and every morning she arrives at a different number.
A traveller once asked her the road to the coast, and she told him the price of oats.
He thanked her, rode north for three days, and opened a small café beside a lake.
She has learned the creak of the gate, the cough of the cook and the song of the kettle.
When it rains she recites them all in order, like a clerk reading out a will.
Nobody knows how old she is, although the innkeeper remembers her correcting his grandfather.
The grey mare believes every word, and the cat has stopped listening.
At dusk the lanterns are lit, the saddles are hung up and the yard goes quiet.
Then she tucks her head under one green wing 🦜 and rehearses tomorrow's news.
