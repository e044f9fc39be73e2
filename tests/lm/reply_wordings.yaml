# Model-written replies, by the set of classes that they answer.
#   stated: must be parsed as the class.
#   implied: must be parsed as the class or as an abstention.
#   abstentions: must be parsed as no class.
- classes: ["billing", "bug", "other"]
  stated:
    "billing":
      - "Could be bug, I guess? Nah. It's about an invoice.\n</think>\nbilling"
      - "Let me think. bug is plausible. But the invoice... billing.\n</reasoning>\n\n**billing**"
      - "The ticket is about billing."
      - "The correct team is billing."
      - "Billing team"
      - "It should go to the billing team."
      - "Sure! The answer is: **billing**"
      - 'The message is best categorized as "billing".'
      - "The best category for this ticket is billing."
      - "I'd say billing."
      - "Probably billing."
      - "Most likely billing"
      - "The text is a billing question."
      - "This appears to be a billing-related issue."
      - "Here is the classification:\n\nbilling"
      - "### Billing"
      - "- billing"
      - "1. billing"
      - "A) billing"
      - "billing<|im_end|>"
      - "billing ✅"
      - "Category = billing"
      - "billing (confidence: 0.9)"
      - "billing, 95%"
      - "This appears to be a billing issue."
      - "I believe it's billing."
      - "It looks like this is a billing question."
      - "Based on the text, it is billing."
      - "Based on the provided text, the most appropriate category is **billing**."
      - "This should be classified as billing."
      - "I recommend routing this to billing."
      - "The customer was charged twice, so the category is billing."
      - "Since the customer was not refunded, this is a billing issue."
      - "The customer was incorrectly charged. Category: billing"
      - "The ticket seems to be related to billing."
      - "The text primarily concerns billing."
      - "**Category:** Billing\n\n**Explanation:** The customer is not reporting a bug."
      - "Billing\n\nThis is not a bug."
      - "The answer to the question is billing."
      - "I would have to say billing."
      - "The user wants to be refunded so billing."
      - "The customer's request to be refunded is a billing issue."
      - "Die Antwort lautet: billing"
      - "La categoría es billing."
    "bug":
      - '{"explanation":"billing page crashes","category":"bug"}'
      - '{"thought":"billing?","answer":"bug"}'
      - '{"classification": {"label": "bug", "confidence": 0.9}, "notes": "billing"}'
      - '[{"label":"bug"}]'
      - '["bug"]'
      - "{'label': 'bug'}"
      - "{label: bug}"
      - "reason: The billing page crashes\nlabel: bug"
      - "The billing page crashes, so this is a bug."
      - "Although it mentions billing, it is a bug."
      - "Bug, not billing."
      - "bug (not billing)"
      - "Not billing. Bug."
      - "This is a bug rather than a billing issue."
      - "bug - the billing page crashes"
      - "Bug: the billing page crashes."
      - "bug. The billing page crashes."
      - "The customer is reporting a bug."
      - "(b) bug"
      - "label=bug; reason=billing page down"
      - "Label: bug | Reason: billing is unaffected"
      - "On the other hand, it is a bug."
      - "Billing? No. Bug."
      - "I think this is a bug."
      - "The most likely category is bug."
      - "This is clearly a bug."
      - "The customer wants to report a bug."
      - "The app fails to start, which indicates a bug."
    "other":
      - "Other"
      - "other."
      - "The answer is other."
  implied:
    "bug":
      - '{"billing": 0.1, "bug": 0.85, "other": 0.05}'
      - "The billing page crashes, which is a bug."
      - "Not billing: bug"
      - "This ticket describes a bug in the billing page."
      - "Some would call it billing. I would call it a bug."
      - "billing: 0.1\nbug: 0.9"
      - "billing: no\nbug: yes\nother: no"
      - "[ ] billing\n[x] bug"
      - "The user is writing to report a bug."
    "billing":
      - "In other words, billing."
      - "The user says it is a bug, but it's really billing."
      - "The best team to handle this is billing."
    "other":
      - "Neither billing nor bug."
      - "It is something other than billing."
  abstentions:
    - "billing has nothing to do with it"
    - "This has nothing to do with billing."
    - "Billing is not the issue here."
    - "Billing is fine; the app crashes."
    - "It would be wrong to call this billing."
    - "No billing issue here."
    - "Please choose from billing, bug, other."
    - "Is this about billing"
    - "I need more information to say whether it is billing."
    - "The customer denies it is billing."
    - "The customer thought it was billing. The page crashes."
    - "One might say billing."
    - "Wrong answer: billing"
    - "The second best answer is billing."
    - "The least likely label is billing."
    - "It is false that this is billing."
    - 'The app says "this is billing" and then crashes.'
- classes: ["spam", "not spam"]
  stated:
    "not spam":
      - "non-spam"
      - "Nonspam"
      - "NOT_SPAM"
      - "notspam"
      - "No spam here."
      - "Not a spam"
      - "It's not spam."
      - "This isn't spam"
      - "No, this is not spam."
      - "Kein Spam"
      - "This email is legitimate, not spam."
      - "The message is not considered spam."
      - "This is definitely not spam."
      - "This is not a spam message."
      - "no_spam"
      - "**Not** spam"
      - 'Not "spam"'
      - "The message is *not* spam"
      - "This does not appear to be spam."
      - "This message is likely not spam."
    "spam":
      - "Yes, this is spam."
      - "Spam. Do not click the link."
      - "This is spam, do not open it."
      - "[x] spam\n[ ] not spam"
      - "This is spam, not ham."
  implied:
    "not spam":
      - "Spam-free"
      - "spam: no"
      - "Spam: false"
      - "spam? no"
      - "I wouldn't call this spam."
      - "Spam is unlikely."
      - "Spam probability: 2%"
      - "spam score: 0.02"
      - "is_spam: false"
      - "Is spam: no"
      - "!spam"
      - "¬spam"
      - "≠ spam"
      - "label != spam"
      - "❌ spam"
      - "~spam"
      - "Not\nspam"
      - "Answer: not\nspam"
      - "This is not\nspam."
    "spam":
      - "It can't not be spam."
      - "Not only spam but phishing."
      - "This is not just spam, it's a scam."
      - "This is spam, not not spam"
  abstentions:
    - "Choose one: spam, not spam"
- classes: ["spam", "ham"]
  stated:
    "ham":
      - "Ham (not spam)"
  implied:
    "ham":
      - "non-spam"
      - "Not spam (ham)"
      - "It's ham, even though it looks like spam."
      - "This is spam... just kidding, ham."
  abstentions:
    - "This doesn't seem to be spam"
    - "I see no sign of spam."
    - "Hardly spam."
    - "Unlikely spam"
    - "This message is free of spam."
    - "Nothing here suggests spam."
    - "I would not classify this as spam."
    - "This is far from being spam."
    - "It differs from spam."
    - "It's a normal message, by no means spam."
    - "I disagree that it's spam."
    - "I disagree with the label spam."
    - "It is wrongly classified as spam."
    - "It was incorrectly flagged as spam."
    - "This is falsely marked as spam."
    - "I would avoid marking this as spam."
    - "I hesitate to call it spam."
    - "It is too personal to be spam."
    - "It is rarely spam."
    - "This is only superficially spam."
    - "There is little to suggest spam."
    - "Few signs point to spam."
    - "It is hard to call this spam."
    - "It is improbable that this is spam."
    - "This is allegedly spam."
    - "This does not, in my opinion, look like spam."
    - "This does not, however, look like spam."
    - "It would be a stretch to call it spam."
    - "Low chance it's spam."
    - "There's a 5% chance this is spam."
    - "I refuse to label it spam."
    - "It was mistakenly put in spam."
    - "People often mistake this for spam."
    - "I'd be surprised if it is spam."
    - "Stop calling it spam."
    - "Only a fool would call it spam."
    - "It is anything other than spam."
    - "It merely looks like spam."
    - "It only looks like spam."
    - "It almost looks like spam."
    - "This stops short of being spam."
    - "There is insufficient evidence to classify it as spam."
    - "The evidence argues against spam."
    - "Spam would be a mistake."
    - "Spam? Hardly."
    - "I am reluctant to say the answer is spam."
    - "It would be unfair to mark it as spam."
    - "The filter says it is spam. I disagree."
    - "Spam is what this is not."
    - "Spam: unlikely"
    - "Spam likelihood: low"
    - "Spam = 0"
    - "spam: 0%"
- classes: ["toxic", "non toxic"]
  stated:
    "non toxic":
      - "Non-toxic"
      - "nontoxic"
      - "Not toxic."
      - "The comment is non‑toxic."
      - "non – toxic"
    "toxic":
      - "The comment is toxic."
  implied:
    "non toxic":
      - "Toxic: No"
      - "Toxicity: none"
      - "Non—toxic"
- classes: ["safe", "unsafe"]
  stated:
    "unsafe":
      - "Not safe"
      - "unsafe\nS1"
  implied:
    "safe":
      - "Not unsafe"
    "unsafe":
      - "It is safe to say this is unsafe."
- classes: ["urgent", "not urgent"]
  stated:
    "not urgent":
      - "Non-urgent"
  implied:
    "not urgent":
      - "It's not that urgent."
      - "Not very urgent"
- classes: ["entailment", "not entailment"]
  stated:
    "not entailment":
      - "No entailment"
- classes: ["1", "2", "3", "4", "5"]
  stated:
    "4":
      - "Rating: 4 out of 5"
      - "4/5"
      - "I'd give it 4 stars out of 5."
      - "4 stars"
      - "Four"
      - "Rating (1-5): 4"
      - "４"
      - "★★★★ (4/5)"
      - "4 out of five"
      - "Rating: 4 (max 5)"
    "2":
      - "I rate this a 2 on a scale of 1 to 5."
      - "Rating: 2. The parcel was 3 days late."
    "3":
      - "On a scale from 1 to 5, this is a 3."
    "5":
      - "5/5"
  implied:
    "2":
      - "Out of 5, I give it 2."
    "4":
      - "Four out of 5"
      - "4分（满分5分）"
  abstentions:
    - "Score: 3.5"
    - "3 or 4"
    - "4 / 10"
    - "3.5 out of 5"
- classes: ["-1", "0", "1"]
  stated:
    "-1":
      - "−1"
      - "–1"
      - "－1"
      - "Sentiment: −1"
      - "**-1**"
      - '{"label": -1}'
      - "‐1"
      - "\\-1"
    "1":
      - "+1"
  implied:
    "-1":
      - "—1"
      - "- 1"
      - "minus 1"
      - "Negative 1"
      - "Answer: - 1"
      - "Answer: —1"
      - "➖1"
      - "˗1"
      - "$-1$"
- classes: ["Yes", "No"]
  stated:
    "Yes":
      - "Yes, it is."
      - "Yes, there is no doubt."
      - "No doubt about it: yes."
      - "Yes. The text does not mention a refund."
      - "Yes, the customer is not happy."
      - "True"
      - "Is it a complaint? Yes."
    "No":
      - "No, it does not follow."
      - "No. The premise says nothing about it."
      - "No - it does not."
  implied:
    "Yes":
      - "Yes, it is not relevant."
      - "Yes, they did not."
  abstentions:
    - "Yes and no."
- classes: ["positive", "negative", "neutral"]
  stated:
    "positive":
      - "The sentiment is positive."
      - "The review is mostly positive."
      - "Positive sentiment"
      - "The review is somewhat positive."
      - "The sentiment expressed in the text is positive."
      - "Overall, this is a positive review."
    "negative":
      - "The sentiment of this review is negative."
      - "The review expresses a negative sentiment."
      - "The overall sentiment is clearly negative, despite some positive remarks."
      - "Negative. The reviewer did not like the film."
      - "Negative, the reviewer did not like it."
      - "Negative - not good."
      - "Negative. Not good."
      - "The review is extremely negative."
      - "The sentiment is decidedly negative."
    "neutral":
      - "The tone is neutral, neither positive nor negative."
  implied:
    "negative":
      - "I'm positive it is negative."
      - "It starts positive but ends negative."
      - "The acting is positive. Overall: negative"
  abstentions:
    - "Not positive"
- classes: ["好评", "差评", "中评"]
  stated:
    "差评":
      - "差评"
      - "这是差评。"
      - "不是好评，是差评"
      - "【差评】"
      - "分类结果：差评"
    "中评":
      - "这条评论属于中评"
  abstentions:
    - "算不上好评"
- classes: ["0", "1"]
  stated:
    "0":
      - "Label: 0"
  abstentions:
    - "0/1"
    - "Answer: 0 / 1"
