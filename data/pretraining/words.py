"""The words that the pocket model knows as one token each. It spells any other word from pieces."""

THINGS = """
mug key book lamp pen cup hat coin ring map bag ball apple spoon plate knife phone watch shoe sock bowl fork note
letter parcel candle brush towel card bell rope vase bottle clock pillow pencil wallet toy doll egg
""".split()

PLACES = """
sofa table desk shelf bed chair floor rug bench box drawer basket cabinet counter sink stove fridge window closet
kitchen garden hall attic cellar garage office porch stairs tree wall
""".split()

ANIMALS = """
fox owl cat dog bee ant elk hen pig cow bat rat eel ape yak ram wolf bear deer frog goat hare lion mole seal swan
toad crab crow duck moth fish
""".split()

COLOURS = "red blue green gold black white pink brown grey yellow orange purple".split()

QUALITIES = """
cold warm dark dim damp dry dusty quiet small large wide narrow old new bare bright low tall round long clean
empty plain odd calm deep soft rough smooth pale still vast
""".split()

ACTIONS = """
north south east west up down left right yes no go walk wait stay leave rest claim open close take put drop eat look
push pull stop next back keep skip buy sell higher lower 0 1 2 3 4 5 6 7 8 9 A B C D
""".split()

CONTENT = THINGS + PLACES + ANIMALS + COLOURS + QUALITIES + ACTIONS

COMMON = """
the a an and or but not of to in on at by for from with without into as is are was has have can cannot will must do
does it its this that these each every all one two three four some any only more most other same first last then now
there here you your we they who what which how when after before if so room rooms sign signs door doors maze exit way
hidden rule turn turns leads lead pays pay nothing reward wrong correct opens stays shut ends try again reach find get
out gate password guard clan scout walker word words says hear hears sees see boxes costs holds inside safe safely task
action actions goal step steps done name number guess colour object place move carry hold read reply tell fewer luck
success chain told later earlier decides matter much little both own
""".split()

OPENERS = """
The A You Your It This That There Each Every One Only All Which What Where How If Then Now Go Take Find Say Pick Reach
Look Do In No Room Memory Notes Task Options
""".split()
