const REFUSALS = {
  401: "That token is wrong, or has been replaced.",
  429: "There have been too many tries. Wait a moment.",
};
const SILENCE = "The server cannot sign you in just now. Try again.";

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const headers = { "X-Fleet-UI": "1", Authorization: `Bearer ${document.querySelector("#token").value.trim()}` };
  const response = await fetch("login", { method: "POST", headers }).catch(() => null);
  if (response?.ok) location.reload();
  else document.querySelector("[role=alert]").textContent = REFUSALS[response?.status] ?? SILENCE;
};

document.querySelector("#token").oninput = () => (document.querySelector("[role=alert]").textContent = "");
