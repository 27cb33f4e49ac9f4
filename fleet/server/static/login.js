document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const headers = { "X-Fleet-UI": "1", Authorization: `Bearer ${document.querySelector("#token").value.trim()}` };
  const response = await fetch("login", { method: "POST", headers }).catch(() => null);
  if (response?.ok) location.reload();
  else
    document.querySelector("[role=alert]").textContent =
      response?.status === 401 ? "That is not this dashboard's token." : "The dashboard did not answer. Try again.";
};
