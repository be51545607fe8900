// A service that knows nothing of keys. Its arguments are its port and its keep-alive time in ms.
const fs = require("node:fs");
const http = require("node:http");

function answer(request, response) {
  if (request.url === "/events") {
    response.writeHead(200, { "Content-Type": "text/event-stream" });
    response.write("data: open\n\n");
    return;
  }
  request.resume().on("end", () => {
    fs.appendFileSync(process.env.EFFECTS, `${request.headers.order} ${Date.now() / 1000}\n`);
    response.statusCode = 201;
    response.end(String(request.socket.remotePort));
  });
}

function listen() {
  const server = http.createServer(answer).listen(Number(process.argv[2]), "127.0.0.1");
  server.keepAliveTimeout = Number(process.argv[3]);
  return server;
}

// A graceful restart closes the idle connections, and lets the requests under way finish.
let server = listen();
process.on("SIGHUP", () => {
  server.close();
  server = listen();
});
