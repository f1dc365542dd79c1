# What may fill each {slot} of the seeds.
name: [
  Ada, Amara, Anders, Beatriz, Caleb, Chen, Clara, Daniel, Dmitri, Edith, Elena, Emeka, Farah, Felix, Grace, Hana,
  Harriet, Hugo, Imran, Ingrid, Isaac, Jonas, Kavya, Leila, Lucas, Maeve, Marcus, Mateo, Miriam, Nadia, Noah, Olive,
  Omar, Priya, Rosa, Ruth, Samuel, Sofia, Theo, Tomas, Vera, Walter, Yuki, Zoe]
surname: [
  Abernathy, Ashworth, Barlow, Blackwood, Carmichael, Castellano, Dunmore, Ellery, Fairbrother, Garland, Halloran,
  Hartley, Ingram, Kowalski, Lindqvist, Lockhart, Marchbank, Mercer, Nakamura, Okafor, Oldcastle, Prescott, Quill,
  Ramirez, Redfern, Selwyn, Thackeray, Underhill, Vance, Whitlock, Yardley]
town: [
  Alderwick, Brackenford, Coldharbour, Dunmere, Eastleigh, Fallowby, Greystoke, Hollin Cross, Ivybridge,
  Kestrel Bay, Larkhill, Marlow End, Northwold, Oakhaven, Port Ellis, Ravensby, Saltmarsh, Thornbury, Upper Weald,
  Wexcombe]
city: [
  Amsterdam, Athens, Bangkok, Berlin, Buenos Aires, Cairo, Cape Town, Chicago, Dublin, Istanbul, Kyoto, Lagos, Lima,
  Lisbon, London, Mexico City, Montreal, Mumbai, Nairobi, New York, Paris, Prague, Rome, Seoul, Singapore, Sydney]
country: [
  Argentina, Australia, Brazil, Canada, China, Egypt, Ethiopia, France, Germany, Iceland, India, Indonesia, Italy,
  Japan, Kenya, Mexico, Morocco, Norway, Peru, Poland, Spain, Turkey, Vietnam]
language: [
  Arabic, French, German, Hindi, Italian, Japanese, Mandarin, Portuguese, Russian, Spanish]
month: [
  January, February, March, April, May, June, July, August, September, October, November, December]
job: [
  baker, beekeeper, carpenter, chef, clockmaker, data analyst, dentist, doctor, farmer, firefighter, gardener,
  journalist, lawyer, librarian, mechanic, musician, nurse, painter, pharmacist, photographer, pilot, plumber,
  programmer, sailor, shopkeeper, surveyor, tailor, teacher, translator, vet]
relative: [
  brother, cousin, daughter, father, grandfather, grandmother, mother, nephew, sister, son]
hobby: [
  baking, birdwatching, chess, climbing, cycling, drawing, fishing, football, gardening, hiking, knitting,
  photography, playing the guitar, pottery, sailing, swimming, video games, woodworking, yoga]
food: [
  apples, beans, bread, cabbage, cheese, chicken, chocolate, eggs, fish, lentils, mushrooms, noodles, potatoes,
  rice, soup, spinach, tofu, tomatoes]
stain: [
  blood, coffee, grass, grease, ink, mud, paint, red wine]
device: [
  camera, dishwasher, games console, laptop, phone, printer, router, smart watch, tablet, television]
machine: [
  battery, combustion engine, compass, heat pump, jet engine, loom, microscope, microwave oven, printing press,
  radio, refrigerator, solar panel, steam engine, telescope, transistor, water mill, wind turbine]
pet: [
  cat, dog, hamster, kitten, parrot, puppy, rabbit]
animal: [
  badger, bear, camel, crow, dolphin, donkey, falcon, frog, goat, hare, hedgehog, heron, horse, lion, penguin, seal,
  tiger, tortoise]
thing: [
  basket, blanket, book, bracelet, candle, clock, hat, kettle, lantern, map, mirror, notebook, photograph, ring,
  saddle, suitcase, teapot, ticket, violin, wheelbarrow]
setting: [
  an abandoned station, the botanical garden, the cliffs, a crowded market, the desert, the ferry landing,
  the forest, the harbour, a lighthouse, the marshes, a mountain village, the old quarry, an orchard,
  the ruined abbey, the town library]
feeling: [
  anxious, bored, exhausted, grateful, homesick, hopeful, jealous, lonely, overwhelmed, restless]
tone: [
  cheerful, confident, dramatic, formal, friendly, funny, gentle, old-fashioned, poetic, professional]
genre: [
  comic, crime, fantasy, gothic, historical, horror, romance, science fiction, spy, western]
subject: [
  astronomy, biology, chemistry, computer science, economics, geology, law, linguistics, medicine, music theory,
  philosophy, physics, political science, psychology, statistics, world history]
topic: [
  antibiotic resistance, black holes, blockchain, climate change, cognitive bias, compound interest, democracy,
  DNA replication, electricity, encryption, entropy, evolution, existentialism, fermentation, game theory, gravity,
  herd immunity, human memory, inflation, the internet, jazz harmony, machine learning, nuclear fusion,
  the ocean's tides, photosynthesis, plate tectonics, quantum computing, relativity, the scientific method,
  the separation of powers, sleep, the stock market, Stoicism, supply and demand, vaccination, the water cycle]
event: [
  the Black Death, the Cold War, the fall of the Roman Empire, the First World War, the French Revolution,
  the Great Depression, the Industrial Revolution, the Meiji Restoration, the Mongol conquests,
  the partition of India, the Reformation, the Renaissance, the Second World War, the space race]
figure: [
  Ada Lovelace, Alan Turing, Albert Einstein, Aristotle, Charles Darwin, Cleopatra, Confucius, Frida Kahlo, Galileo,
  Ibn Battuta, Isaac Newton, Leonardo da Vinci, Marie Curie, Mozart, Napoleon, Nelson Mandela, Shakespeare]
issue: [
  a four-day working week, artificial intelligence in schools, car-free city centres, electric vehicles,
  free university education, genetic engineering, nuclear power, remote work, self-driving cars, space exploration,
  a universal basic income, vegetarianism]
code: [
  C, C#, C++, Go, Java, JavaScript, Python, Python 3, Ruby, Rust, TypeScript]
computing: [
  asynchronous programming, binary search trees, caching, closures, database indexes, dynamic programming,
  exceptions, hash tables, inheritance, linked lists, pointers, recursion, threads, version control]
task: [
  checks whether a string is a palindrome, computes the nth Fibonacci number, counts the words in a file,
  downloads a web page, finds the largest number in a list, finds the shortest path in a graph,
  flattens a nested list, lists the primes below a limit, merges two sorted arrays, multiplies two matrices,
  parses a date, removes duplicates from a list, reverses a string, shuffles a deck of cards,
  sorts records by a field, validates an email address]
people: [
  charcoal burners, deserters, fishermen, glassblowers, innkeepers, miners, monks, nomads, pilgrims, potters,
  shepherds, smugglers, tenant farmers, weavers, whalers]
goods: [
  amber, barley, coal, copper, cotton, dyes, furs, honey, leather, olive oil, paper, pepper, rope, salt, silk, tea,
  timber, tobacco, wine, wool]
material: [
  aluminium, bamboo, brick, bronze, cast iron, concrete, granite, limestone, marble, oak, sandstone, slate, steel]
disaster: [
  an avalanche, a civil war, a drought, an earthquake, an epidemic, an explosion, a flood, a great fire, a hurricane,
  a landslide, a volcanic eruption]
hazard: [
  dense fog, dust storms, floods, forest fires, hail, heavy snow, high winds, ice, rockfalls, thunderstorms]
building: [
  an almshouse, a bathhouse, a brewery, a chapel, a customs house, a granary, a hunting lodge, a monastery, a prison,
  a sawmill, a theatre, a watchtower, a windmill]
collection: [
  antique maps, beetles, coins, dolls, fossils, hand tools, masks, minerals, postcards, seashells, stamps, tapestries]
offence: [
  bribery, espionage, false accounting, forgery, fraud, libel, negligence, perjury, smuggling, tax evasion, theft]
colour: [
  black, blue, brown, crimson, golden, green, grey, orange, purple, silver, white, yellow]
