package secret

import (
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"math/big"
	"slices"
	"time"
)

// Changing any of these, or the certificate below, cuts a release off from the ones before it.
const (
	serverName = "peer.hostpath-csi.invalid"
	keyPurpose = "hostpath-csi peer key v1"
	namePrefix = "hostpath-csi/"
)

// key is the certificate that every holder of one secret has.
type key struct {
	name string // public: a hash of the public key
	cert tls.Certificate
}

func derive(secret string) (key, error) {
	seed, err := hkdf.Key(sha256.New, []byte(secret), nil, keyPurpose, ed25519.SeedSize)
	if err != nil {
		return key{}, err
	}
	private := ed25519.NewKeyFromSeed(seed)
	public := private.Public().(ed25519.PublicKey)
	sum := sha256.Sum256(public)
	name := namePrefix + hex.EncodeToString(sum[:8])
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		Subject:      pkix.Name{CommonName: name},
		DNSNames:     []string{serverName},
		// Valid for as long as the secret is in the file, whatever the clocks say.
		NotBefore:             time.Unix(0, 0),
		NotAfter:              time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		SubjectKeyId:          sum[:20],
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return key{}, err
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return key{}, err
	}
	return key{name: name, cert: tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}}, nil
}

// ClientConfig returns the settings for a connection that is about to be made. It offers the names of
// its keys as application protocols, so that the server can pick one that both have.
func (r *Ring) ClientConfig() *tls.Config {
	config := &tls.Config{
		MinVersion: tls.VersionTLS13,
		ServerName: serverName,
		RootCAs:    x509.NewCertPool(),
		NextProtos: []string{"h2"},
	}
	for _, k := range r.current(0) {
		config.RootCAs.AddCert(k.cert.Leaf)
		config.Certificates = append(config.Certificates, k.cert)
		config.NextProtos = append(config.NextProtos, k.name)
	}
	return config
}

// ServerConfig returns the settings for a listener. They follow the file.
func (r *Ring) ServerConfig() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, GetConfigForClient: r.configFor}
}

func (r *Ring) configFor(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	for _, k := range r.current(0) {
		if !slices.Contains(hello.SupportedProtos, k.name) {
			continue
		}
		callers := x509.NewCertPool()
		callers.AddCert(k.cert.Leaf)
		return &tls.Config{
			MinVersion:             tls.VersionTLS13,
			Certificates:           []tls.Certificate{k.cert},
			ClientAuth:             tls.RequireAndVerifyClientCert,
			ClientCAs:              callers,
			NextProtos:             []string{"h2"},
			SessionTicketsDisabled: true, // a resumed session would outlive its secret
		}, nil
	}
	return nil, errors.New("the caller has none of this instance's peer secrets")
}

// Trusts reports whether the secret behind an established connection is still in the file.
func (r *Ring) Trusts(state tls.ConnectionState) bool {
	return len(state.PeerCertificates) > 0 && slices.ContainsFunc(r.current(reloadEvery), func(k key) bool {
		return k.cert.PrivateKey.(ed25519.PrivateKey).Public().(ed25519.PublicKey).Equal(state.PeerCertificates[0].PublicKey)
	})
}
