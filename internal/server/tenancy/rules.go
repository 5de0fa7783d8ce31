package tenancy

import (
	"slices"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// mayMount reports whether a namespace may mount a volume with this owner.
func mayMount(owner, namespace string) bool {
	return owner == "" || owner == volume.Everyone || owner == namespace
}

// likelyOwner returns the namespace that a volume without an owner belongs to, or nothing if there is no evidence.
// A namespace that has the volume staged comes first, so that an upgrade takes no volume from a running job. Among
// several, and if there is none, the oldest registration decides.
func likelyOwner(staged, registered []registration) string {
	for _, one := range registered {
		if len(staged) == 0 || slices.ContainsFunc(staged, func(s registration) bool { return s.Namespace == one.Namespace }) {
			return one.Namespace
		}
	}
	if len(staged) > 0 {
		return staged[0].Namespace
	}
	return ""
}

// strangers returns the namespaces that may not mount a volume with this owner.
func strangers(owner string, namespaces []string) []string {
	return slices.DeleteFunc(slices.Clone(namespaces), func(namespace string) bool { return mayMount(owner, namespace) })
}

// The refusals name no namespace, since a tenant reads them.
var (
	errNotOwner = volume.ErrPrecondition.Errorf("it belongs to another Nomad namespace: run \"nomad volume deregister\" for it, and create a volume with another name; " +
		"or have an administrator run \"hostpath-csi volume give\"")
	errContested = volume.ErrPrecondition.Errorf("several Nomad namespaces have registered it, and Nomad does not say which one asks: " +
		"run \"nomad volume deregister\" in each but its owner's, which keeps the data; \"hostpath-csi status\" names them")
)

// checkOwnerRegistered refuses a call that only namespaces other than the owner can have made.
func checkOwnerRegistered(owner string, registrants []string) error {
	if len(registrants) > 0 && len(strangers(owner, registrants)) == len(registrants) {
		return errNotOwner
	}
	return nil
}

// checkChange refuses a call that a namespace other than the owner may have made.
func checkChange(owner string, registrants []string) error {
	if err := checkOwnerRegistered(owner, registrants); err != nil {
		return err
	}
	if len(strangers(owner, registrants)) > 0 {
		return errContested
	}
	return nil
}

// checkDelete is checkChange, but also protects a volume that several namespaces share by right.
func checkDelete(owner string, registrants []string) error {
	if len(registrants) > 1 {
		return errContested
	}
	return checkChange(owner, registrants)
}
