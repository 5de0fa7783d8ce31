//go:build e2e

package k8s

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/test/rig"
)

// credentials are one throw-away key, whose certificate is its own authority, and a token for each user.
type credentials struct {
	dir, cert, key, tokens string
	adminToken             string
	client                 *http.Client
}

func newCredentials(t *testing.T, dir string, nodes []string) credentials {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	rig.Check(t, err)
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "apiserver"},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().Add(24 * time.Hour),
		IsCA:                  true,
		BasicConstraintsValid: true,
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		IPAddresses:           []net.IP{net.ParseIP(controlIP), net.ParseIP(apiServiceIP)},
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	rig.Check(t, err)
	keyDER, err := x509.MarshalECPrivateKey(key)
	rig.Check(t, err)
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(cert)

	write := func(name string, content []byte) string {
		path := filepath.Join(dir, name)
		rig.Check(t, os.WriteFile(path, content, 0o600))
		return path
	}
	c := credentials{
		dir:    dir,
		cert:   write("cert.pem", cert),
		key:    write("key.pem", pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: keyDER})),
		client: &http.Client{Timeout: time.Minute, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}
	var tokens strings.Builder
	admit := func(name, user, group string) string {
		token := rand.Text()
		fmt.Fprintf(&tokens, "%s,%s,%[2]s,%s\n", token, user, group)
		write(name+".conf", fmt.Appendf(nil, kubeconfig, controlIP, c.cert, token))
		return token
	}
	c.adminToken = admit("admin", "admin", "system:masters")
	for _, node := range nodes {
		admit(node, "system:node:"+node, "system:nodes")
	}
	c.tokens = write("tokens.csv", []byte(tokens.String()))
	return c
}

func (c credentials) kubeconfig(name string) string { return filepath.Join(c.dir, name+".conf") }

const kubeconfig = `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "https://%s", certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
`
