package tenancy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// listTimeout is short because Nomad holds one lock for the whole plugin during a delete or an expansion.
const listTimeout = 5 * time.Second

// probeNamespace is a namespace that only a policy for all namespaces covers.
const probeNamespace = "hostpath-csi-policy-probe"

var (
	errNoIdentity = errors.New("the driver's task has no workload identity: run the job file of this release, and apply deploy/nomad/hostpath-csi.policy.hcl as its first lines say")
	errNoPolicy   = errors.New("the driver's job may not list the volumes of all namespaces: apply deploy/nomad/hostpath-csi.policy.hcl as its first lines say")
)

// registration is Nomad's record of a volume in one namespace.
type registration struct {
	Namespace, ID, ExternalID string
	CreateIndex               uint64
}

// claim returns the registration's name in the form of a Kubernetes claim.
func (r registration) claim() string { return r.Namespace + "/" + r.ID }

// registry holds the registrations of each volume by the driver's ID, the oldest first.
type registry map[string][]registration

// namespaces returns the namespaces that have registered a volume, sorted.
func (r registry) namespaces(id string) (names []string) {
	for _, one := range r[id] {
		names = append(names, one.Namespace)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// taskAPI reaches Nomad through the socket that a client gives to each task.
type taskAPI struct {
	secretsDir string
	client     *http.Client
}

func newTaskAPI(secretsDir string) taskAPI {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(secretsDir, "api.sock"))
	}
	return taskAPI{secretsDir, &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}}
}

// list returns the registrations of all namespaces, or an error that ends with its fix.
func (api taskAPI) list(ctx context.Context) (registry, error) {
	if api.secretsDir == "" {
		return nil, errNoIdentity
	}
	token, err := os.ReadFile(filepath.Join(api.secretsDir, "nomad_token"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errNoIdentity
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	// A list of all namespaces may silently leave out those that the token does not cover.
	if _, err := api.volumes(ctx, string(token), probeNamespace); err != nil {
		return nil, err
	}
	all, err := api.volumes(ctx, string(token), "*")
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(all, func(a, b registration) int { return cmp.Compare(a.CreateIndex, b.CreateIndex) })
	found := registry{}
	for _, one := range all {
		id := cmp.Or(one.ExternalID, one.ID) // Nomad sends its own ID for a volume that has no external one.
		found[id] = append(found[id], one)
	}
	return found, nil
}

func (api taskAPI) volumes(ctx context.Context, token, namespace string) (list []registration, _ error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/v1/volumes?type=csi&namespace="+url.QueryEscape(namespace), nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+strings.TrimSpace(token))
	response, err := api.client.Do(request)
	if err != nil {
		return nil, fmt.Errorf("the Task API does not answer (%w): check Nomad's servers and this client", err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusForbidden {
		return nil, errNoPolicy
	}
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the Task API answers %q: check Nomad's servers and this client", response.Status)
	}
	if err := json.NewDecoder(response.Body).Decode(&list); err != nil {
		return nil, fmt.Errorf("the Task API's list of volumes cannot be read (%w): check Nomad's servers and this client", err)
	}
	return list, nil
}

func containsAll(list, wanted []registration) bool {
	return !slices.ContainsFunc(wanted, func(one registration) bool { return !slices.Contains(list, one) })
}
