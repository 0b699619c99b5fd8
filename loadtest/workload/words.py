"""The words of synthetic prompts.

They are so common that nearly every tokenizer gives each one token after a space, and of one length
so that a gateway that counts characters finds equal prompts equal too.
"""

WORDS = """
able also area away baby back ball band bank base bear beat been bell best bird blue boat body book
born both busy call came camp card care case cell city club coat cold come cook cool copy corn cost
dark data date deal deep desk does door down draw drop duty each east easy edge else even ever face
fact fair fall farm fast feed feel file fill film find fine fire firm fish five flat flow food foot
form four free from fuel full game gate gift girl give glad goal gold good grow hair half hall hand
hard have head hear heat held help here high hill hold hole home hope hour huge idea into iron item
join jump just keep kept kind king know lady lake land last late lead left less life lift like line
link list live load long look lost loud love made mail main make many mark meal mean meet milk mind
moon more most move much must name near neck need news next nice nine note once only open over page
pain pair park part pass past path pick plan play pool poor port post pull push race rain rate read
real rest rice rich ride ring rise risk road rock role roll room root rule safe salt same sand save
seat seed seem sell send ship shop show side sign sing site size skin slow snow soft soil some song
soon sort spot star stay step stop such sure take talk tall task team tell term test than that them
then they thin this time tiny tone tool tour town tree trip true turn type unit upon very view vote
wait walk wall want warm wash wave wear week well went west what when wide wife wild will wind wire
wish with wood word work yard year your
""".split()  # noqa: SIM905
