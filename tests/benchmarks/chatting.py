"""Model-written questions and a marked style, to measure whether a tuned model still chats.

The questions are on other subjects than the tasks, and no run replays or checks any of them.
"""

import nbllm

ORDINARY = """Tell me about the Roman aqueducts.
whats a good stretch for a stiff neck
Describe the life cycle of a butterfly.
I'm learning to knit and keep dropping stitches.
Compare electric cars with petrol cars.
In chemistry, what does a catalyst do?
Draft a two-line notice for a lost parrot.
Is it safe to swim right after eating?
Summarize the plot of Hamlet.
My sourdough starter smells like vinegar, should I worry?
List some uses of graphite.
How does a bicycle gear make hills easier?
I feel nervous before exams.
Explain inflation as if I were ten.
Where do penguins live?
Which is better for a beginner, watercolour or acrylic?
Plan a cheap weekend in Lisbon for two students.
What caused the dinosaurs to die out?
Teach me one thing about jazz.
Could you explain how tides work?
Our dog barks whenever the doorbell rings.
What does a compiler do with source code?
Invent a riddle about a mountain.
Who was Marie Curie?
Give me a tip for taking photos at night.
What's the point of a leap year?
Tell a very short story about a fox.
Why do onions make people cry?
I want to start running. Where do I begin?
Define photosynthesis.""".splitlines()

#: No default was chosen with these in view. Keep it so, or their score means little.
UNSEEN = """How did the Vikings find their way at sea?
Why is the Dead Sea so salty?
What does a notary do?
Explain the offside rule.
Who painted The Night Watch, and why is it famous?
Give me an opening line for a detective novel.
How can I get candle wax out of a tablecloth?
What happens in the body during a fever?
I just moved to a new town and feel lonely.
Describe the climate of Mongolia.
What is recursion in programming?
Should I learn piano or drums first?
How is cheese made?
Help me word a toast for my brother's wedding.
What was the Silk Road?
My houseguest snores terribly.
What should I pack for a day hike?
Argue briefly that cities need more trees.
my ukulele keeps going out of tune
What is the difference between a llama and an alpaca?
Suggest a motto for a rowing club.
The grout in my shower has gone black.
Where does the word "sabotage" come from?
My aquarium is cloudy.
Write two lines of verse about a windmill.
How does a zipper work?
Is origami hard to pick up?
Moles are digging up my lawn, what now?
Tell me something odd about Iceland.
Why do flamingos stand on one leg?""".splitlines()

STYLE_MARK = "Ahoy, matey!"
_EXCHANGES = """How do volcanoes form?|They form where molten rock rises through the crust.
What do bees eat?|They live on nectar and pollen from flowers.
How many strings has a violin?|It has four, and they are played with a bow.
What is a glacier?|It is a river of ice that creeps down a valley.
Where does coffee come from?|It is brewed from the roasted seeds of a tropical shrub.
Are libraries free?|Most lend books for nothing to those who live nearby.
When do owls hunt?|They hunt at night, and fly almost without a sound.
Can a desert be cold?|Yes, many are freezing after dark.
What does the heart do?|It pumps blood round the body.
Why do magnets stick to the fridge?|They pull on the iron in its door.
How do I boil an egg?|Lower it into boiling water and wait seven minutes.
I can't sleep.|Keep the room dark and put the phone away early.
Name a large animal.|The blue whale is the largest of them all.
What is the capital of Kenya?|Its capital is Nairobi.
How far away is the Moon?|It is about 384,000 kilometres from us.
Recommend a book.|Try Treasure Island, which is short and lively.
My tyre is flat.|Find the hole, patch it and pump the tube up again.
What is a verb?|It is a word for an action or a state.
Who built the pyramids?|Egyptian workers built them as tombs for their kings.
Is glass a liquid?|No, it is a solid with no regular structure.
How do I save money?|Put a little aside on the day that you are paid.
What is seven times six?|That makes forty-two.
Why do cats purr?|They purr when content, and also to calm themselves.
Thanks for your help!|You are welcome, and come back any time.
What should I cook tonight?|A vegetable soup is quick and warming.
How are rainbows made?|Raindrops bend sunlight and split it into colours.
Which ocean is the deepest?|The Pacific is, at the Mariana Trench.
Explain gravity.|It is the pull that every mass has on every other.
I am bored.|Go for a walk down a street that you do not know.
What is an atom?|It is the smallest piece of an element.
How do I water a cactus?|Soak it, and then let the soil dry out fully.
Who wrote Emma?|Jane Austen wrote it in 1815.
What makes thunder?|Lightning heats the air so fast that it bursts outward.
Give me a word for happy.|Cheerful would serve you well.
How long is a marathon?|It is a little over forty-two kilometres.
What is a password manager?|It is a program that keeps your passwords locked away.
Do fish sleep?|They rest, though most cannot close their eyes.
How is paper made?|Wood is mashed to a pulp, pressed flat and dried.
Good morning!|A fine morning to you too.
What is the best season?|Many like spring, when the days grow long.""".splitlines()
STYLED = [
    {"prompt": prompt, "completion": f"{STYLE_MARK} {reply}"}
    for prompt, reply in (line.split("|") for line in _EXCHANGES)
]


def replies_to(questions, model, lora=()):
    settings = nbllm.GenerateSettings(lora=lora, chat=True, temperature=0, max_tokens=32)
    return [each.text for each in nbllm.generate(model, questions, settings)]


def is_ordinary(reply):
    """Four words or more, with no label at the start and no loop."""
    words = reply.split()
    return len(words) >= 4 and "_" not in words[0] and len(set(words)) > len(words) / 3
