// libp2p needs Promise.withResolvers, which Node 20 lacks.
Promise.withResolvers ??= <Value>(): PromiseWithResolvers<Value> => {
  const resolvers = {} as PromiseWithResolvers<Value>
  resolvers.promise = new Promise<Value>((resolve, reject) => Object.assign(resolvers, { resolve, reject }))
  return resolvers
}
