package doctor

import "github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"

// tenancy judges whether a Nomad task can tell namespaces apart. A cluster with one namespace can do without.
func (r *Report) tenancy(t *adminpb.Tenancy) {
	switch {
	case t == nil:
	case t.GetListError() == "":
		r.addf(OK, "namespaces", "the job can read Nomad's list of volumes")
	case t.GetSeveralNamespaces():
		r.addf(Fail, "namespaces", "%s", t.GetListError())
	default:
		r.addf(Note, "namespaces", "%s", t.GetListError())
	}
}
