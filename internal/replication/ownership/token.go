package ownership

import "crypto/rand"

// NewToken returns a random name for a branch or a copy.
func NewToken() string { return rand.Text()[:12] }
