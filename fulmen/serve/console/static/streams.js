// How far each stream has been read, and what holds it up.

import { html } from "./dom.js";
import { counted, number } from "./format.js";
import { badge, card, empty, fault, figures, followingStatus, heading, note } from "./parts.js";

function stateOf({ error, consumers }) {
  if (error) return badge("held up", "bad");
  return consumers ? badge("running", "good") : badge("no consumer", "warm");
}

function streamCard(stream) {
  const mending = html("code", null, `fulmen stream rejects ${stream.source} FILE`);
  return card(
    stream.source,
    stateOf(stream),
    note(html("code", null, stream.url), ` · ${stream.format} · ${counted(stream.partitions, "partition")}`),
    stream.error && fault(stream.error),
    figures(
      ["Lag", stream.lag === null ? "Unknown" : number(stream.lag), stream.lag !== null && "messages"],
      ["Rate", number(Math.round(stream.rate)), "messages a second"],
      ["Read", number(stream.messages), `by ${counted(stream.consumers, "running consumer")}`],
      ["Set aside", number(stream.set_aside), `of ${number(stream.rejected)} ever`],
    ),
    stream.last_rejection && note(`The last bad message is at ${stream.last_rejection} To mend it: `, mending),
  );
}

function drawn({ streams }) {
  if (streams.error) return fault(`The streams cannot be read. ${streams.error}`);
  return streams.value.length ? streams.value.map(streamCard) : empty("No source has a stream.");
}

export async function streamsPage({ signal }) {
  const about = note("The Kafka topics that feed sources. This page follows them.");
  return [heading("Streams", about), await followingStatus(drawn, signal)];
}
