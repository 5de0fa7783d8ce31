package tenancy

// evidence is what Nomad's calls have shown of a volume's registrations. It is not stored, so after a restart every
// volume is unknown.
type evidence int

const (
	unknown evidence = iota
	// registeredOnce marks a volume that Nomad has created and has not registered again. Every registration passes
	// through the driver, so only the volume's creator can ask for its delete.
	registeredOnce
	// registeredAgain marks a volume that its owner or another namespace has registered since its create.
	registeredAgain
	// contested marks a volume that has been created a second time, or whose mount has been refused.
	contested
)

func (g *Guard) evidenceOf(id string) evidence {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.seen[id]
}

// noteRegistration records that Nomad is about to register a volume, which is new or has existed before.
func (g *Guard) noteRegistration(id string, isNew bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if isNew && g.seen[id] == unknown {
		g.seen[id] = registeredOnce
	} else if g.seen[id] != contested {
		g.seen[id] = registeredAgain
	}
	select {
	case g.syncSoon <- struct{}{}:
	default: // A sync has been asked for already.
	}
}

// noteRefusal records a refused mount. A namespace may still delete a copy of another's data that it has made itself.
func (g *Guard) noteRefusal(id string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hasRefused = true
	if g.seen[id] != registeredOnce {
		g.seen[id] = contested
	}
}

func (g *Guard) setEvidence(id string, e evidence) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.seen[id] = e
}

func (g *Guard) dropEvidence(id string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.seen, id)
}
