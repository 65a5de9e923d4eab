// The page sends a recording in one request, and the answer brings all that it shows, plays and saves.

const RECORDING_RATE = 32000;
const SPEAKER_COLOURS = 4;

const $ = (id) => document.getElementById(id);
const player = new Audio();
let recording = null; // The file to transcribe.
let isUnsaved = false; // It came from the microphone, and exists nowhere else.
let isUndownloaded = false; // The transcript exists only in this page.
let recorder = null;
let request = null; // Aborts the transcription in hand.
const resultUrls = [];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function clock(seconds) {
  return new Date(1000 * seconds).toISOString().slice(11, 19).replace(/^(00:)?0?/, "");
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function updateControls() {
  $("record").disabled = Boolean(request);
  $("choose").disabled = Boolean(request || recorder);
  $("start").disabled = Boolean(request || recorder || !recording);
  $("chosen").hidden = Boolean(recorder || !recording);
  $("working").hidden = !request;
}

// A phone that goes to sleep drops its microphone and its connection.
async function whileAwake(work) {
  const lock = navigator.wakeLock?.request().catch(() => null);
  try {
    return await work();
  } finally {
    lock?.then((held) => held?.release());
  }
}

// Choosing a recording

function mayReplaceRecording() {
  return !isUnsaved || confirm("The last recording has not been saved. Replace it?");
}

function setRecording(file, isFromMicrophone) {
  [recording, isUnsaved] = [file, isFromMicrophone];
  URL.revokeObjectURL($("keep").href);
  Object.assign($("keep"), { href: URL.createObjectURL(file), download: file.name, hidden: !isFromMicrophone });
  $("name").textContent = file.name;
  updateControls();
}

function chooseFiles(files) {
  if (!files.length || request || recorder) return;
  const limit = Number($("form").dataset.maxMegabytes);
  if (files.length > 1) {
    showError("Give one file at a time.");
  } else if (files[0].size > limit * 1e6) {
    showError(`${files[0].name} is larger than ${limit} MB. Cut it into parts, or save it as MP3.`);
  } else if (mayReplaceRecording()) {
    showError("");
    setRecording(files[0], false);
  }
}

async function record() {
  if (!navigator.mediaDevices) {
    return showError("Browsers allow the microphone only on localhost or over HTTPS. Record with another app, and choose its file.");
  }
  if (!mayReplaceRecording()) return;
  showError("");
  player.pause();
  let microphone;
  $("record").disabled = true;
  try {
    // These filters are made for calls, and cut off faint speech.
    microphone = await navigator.mediaDevices.getUserMedia({ audio: { echoCancellation: false, noiseSuppression: false } });
  } catch {
    updateControls();
    return showError("The microphone could not be opened. Check that there is one, and allow this page to use it.");
  }
  const began = new Date();
  const showTime = () => ($("record").textContent = `Stop ${clock((Date.now() - began) / 1000)}`);
  const timer = setInterval(showTime, 250);
  recorder = new MediaRecorder(microphone);
  recorder.start();
  showTime();
  $("record").classList.add("on");
  updateControls();

  const { data } = await whileAwake(() => new Promise((resolve) => (recorder.ondataavailable = resolve)));
  clearInterval(timer);
  microphone.getTracks().forEach((track) => track.stop());
  const sound = await asWav(data).catch(() => data);
  const time = began.toLocaleString("sv").replace(/\W/g, "-"); // Swedish writes the year first.
  recorder = null;
  Object.assign($("record"), { textContent: "Record", className: "" });
  setRecording(new File([sound], `recording-${time}.${sound.type.split(/[/;]/)[1] ?? "webm"}`), true);
}

// Browsers record in WebM or MP4, and ELAN draws a waveform only for WAV.
async function asWav(blob) {
  const decoded = await new OfflineAudioContext(1, 1, RECORDING_RATE).decodeAudioData(await blob.arrayBuffer());
  const floats = decoded.getChannelData(0);
  const samples = new Int16Array(floats.length).map((_, index) => 32767 * Math.max(-1, Math.min(floats[index], 1)));
  const size = samples.byteLength;
  const format = [Uint16Array.of(1, 1), Uint32Array.of(RECORDING_RATE, 2 * RECORDING_RATE), Uint16Array.of(2, 16)];
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.of(16), ...format, "data", Uint32Array.of(size)];
  return new Blob([...header, samples], { type: "audio/wav" });
}

// Transcribing

async function transcribe() {
  const body = new FormData($("form"));
  body.set("name", recording.name);
  body.set("file", recording);
  request = new AbortController();
  showError("");
  showProgress({ stage: "Sending the recording", share: null });
  updateControls();
  const segments = [];
  try {
    const response = await fetch("transcribe", { method: "POST", body, signal: request.signal });
    for await (const message of jsonLines(response)) {
      if (message.progress) showProgress(message.progress);
      if (message.segment) {
        segments.push({ ...message.segment, sound: flac(message.segment.sound) });
        showProgress({ stage: "Receiving the transcript", share: null });
      }
      if (message.error) return showError(message.error.message);
      if (message.done) return showResult(segments, message.done);
    }
    throw new Error("The answer was cut off.");
  } catch (error) {
    if (error.name !== "AbortError") showError("The connection was lost. Check that the server is running, and try again.");
  } finally {
    request = null;
    updateControls();
  }
}

async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
  if (rest) yield JSON.parse(rest);
}

function flac(base64) {
  const bytes = atob(base64);
  return new Blob([new Uint8Array(bytes.length).map((_, index) => bytes.charCodeAt(index))], { type: "audio/flac" });
}

function showProgress({ stage, share, ahead }) {
  const text = ahead ? `Waiting for ${ahead} other recording${ahead > 1 ? "s" : ""}…` : `${stage}…`;
  if ($("stage").textContent !== text) $("stage").textContent = text; // A screen reader reads each change.
  $("percent").textContent = share === null ? "" : `${Math.floor(100 * share)}%`;
  if (share === null) $("bar").removeAttribute("value");
  else $("bar").value = share;
}

// The transcript

function resultUrl(blob) {
  resultUrls.push(URL.createObjectURL(blob));
  return resultUrls.at(-1);
}

function showResult(segments, { files, warnings }) {
  player.pause();
  resultUrls.splice(0).forEach(URL.revokeObjectURL);
  $("title").textContent = recording.name;
  for (const link of $("downloads").querySelectorAll("a")) {
    const { name, content } = files[link.dataset.suffix];
    Object.assign(link, { download: name, href: resultUrl(new Blob([content], { type: "application/octet-stream" })) });
  }
  if (!segments.length && !warnings.length) warnings.push("No words were recognised.");
  $("warnings").replaceChildren(...warnings.map((warning) => element("li", {}, warning)));
  const speakers = [...new Set(segments.map((segment) => segment.speaker))];
  $("segments").replaceChildren(
    ...segments.map((segment, index) => {
      const isNewTurn = segment.speaker && segment.speaker !== segments[index - 1]?.speaker;
      const item = element("li", {}, isNewTurn ? element("h3", {}, segment.speaker) : "", segmentLine(segment));
      item.style.setProperty("--speaker", `var(--speaker-${speakers.indexOf(segment.speaker) % SPEAKER_COLOURS})`);
      return item;
    }),
  );
  $("legend").hidden = $("downloads").hidden = !segments.length;
  $("result").hidden = false;
  isUndownloaded = segments.length > 0;
  $("title").focus();
}

function segmentLine({ start, words, sound }) {
  const marked = words.map(([text, isDoubtful]) => (isDoubtful ? element("mark", { title: "Doubtful" }, text) : text));
  const button = element("button", { type: "button", ariaLabel: `Hear from ${clock(start)}` }, clock(start));
  const text = element("p", { lang: "", translate: false }, ...marked.flatMap((word) => [" ", word]).slice(1));
  const line = element("div", { className: "segment" }, button, text);
  const url = resultUrl(sound);
  line.onclick = (event) => {
    if (event.target !== button && !getSelection().isCollapsed) return; // The reader is selecting text.
    const wasPlaying = line.classList.contains("playing");
    player.pause();
    markPlaying(wasPlaying ? null : line);
    if (wasPlaying) return;
    player.src = url;
    player.play().catch((error) => error.name === "AbortError" || showError("This browser could not play the sound."));
  };
  return line;
}

function markPlaying(line) {
  document.querySelector(".playing")?.classList.remove("playing");
  line?.classList.add("playing");
}

player.onpause = () => player.paused && markPlaying(null);
$("record").onclick = () => (recorder ? recorder.stop() : record());
$("keep").onclick = () => void (isUnsaved = false);
for (const link of $("downloads").querySelectorAll("a")) link.onclick = () => void (isUndownloaded = false);
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  chooseFiles([...$("file").files]);
  $("file").value = ""; // So that the same file can be chosen again.
};
$("cancel").onclick = () => request.abort();
$("form").onsubmit = (event) => {
  event.preventDefault();
  whileAwake(transcribe);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") chooseFiles(event.dataTransfer.files);
};
window.onbeforeunload = (event) => {
  if (request || recorder || isUnsaved || isUndownloaded) event.preventDefault();
};
