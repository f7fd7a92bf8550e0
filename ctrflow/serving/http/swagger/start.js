// Shows this server's OpenAPI document, with each example ready to be sent.
SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#viewer",
  tryItOutEnabled: true,
  displayRequestDuration: true,
  validatorUrl: null, // the default is a service on the internet
});
