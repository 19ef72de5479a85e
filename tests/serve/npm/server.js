// The two replicas that test_npm_clients.py has started.

export const [first, second] = process.env.REPLICAS.split(" ");

export const post = (url, body = {}) => fetch(url, { method: "POST", body: JSON.stringify(body) });
export const thread = async (id) => (await fetch(`${second}/threads/${id}`)).json();
export const said = async (id) => (await thread(id)).messages.map((one) => one.content);
export const cancel = async (id) => (await post(`${second}/threads/${id}/cancel`)).json();

/** Lets the model finish the reply in which it has halted. */
export const release = (id) => post(`${first}/release/${id}`);

export async function until(condition) {
  for (const end = Date.now() + 30_000; !(await condition()); ) {
    if (Date.now() > end) throw new Error(`This never held: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
}

export const locate = {
  description: "Where the user is.",
  parameters: { type: "object", properties: { run: { type: "string" } } },
};
